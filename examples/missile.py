"""Track a missile from a radar's range and bearing, and say where it came from and will land."""

import jax
import numpy as np

from probjax import nonlinear, problems

# The radar stands on a hill, so the climbing missile's bearing jumps from -pi to pi.
model = problems.range_bearing_radar(station=(40_000, 2_000), dt=0.5)
states, readings = nonlinear.sample(jax.random.key(0), model, 280, angles=(1,))

# The radar is jammed for ten seconds, and loses the missile 70 seconds into its flight.
readings = readings.at[60:80].set(np.nan).at[140:].set(np.nan)
landing = np.argmax(states[20:, 1] < 0) + 20

live = nonlinear.filter(model, readings, method="unscented", angles=(1,))
hindsight = nonlinear.smooth(model, readings, method="unscented", angles=(1,))

print("Distance downrange:")
for label, track, step in [
    ("at launch, in hindsight", hindsight, 0),
    ("as jamming ends, live", live, 79),
    ("as jamming ends, in hindsight", hindsight, 79),
    ("at the time of landing, forecast", live, landing),
]:
    estimate, margin = track.means[step, 0], 2 * np.sqrt(track.covs[step, 0, 0])
    print(f"  {label:33} {estimate:6.0f} +/- {margin:3.0f} m, truly {states[step, 0]:6.0f}")
