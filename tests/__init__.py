"""A regular package, so that scripts find it before the `tests` that pgx installs."""
