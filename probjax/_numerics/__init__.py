"""The numerical work that the public modules share."""
