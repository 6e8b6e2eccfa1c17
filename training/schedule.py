"""AdamW's rate and momentum, for groups that train only part of the time."""

import math

MOMENTUM = 0.9
_RATE_SHARE = 1 / 1400  # of a typical weight: the best for SmolLM2-135M, and 1.4e-5 for the usual size of 0.02
_LARGEST_BOOST = 4  # the most that has been measured against full fine-tuning


def default_rate(weight_size: float, active_share: float) -> float:
    """AdamW moves a weight by about the rate whatever its size, and a group must make up for the steps it sits out."""
    return weight_size * _RATE_SHARE * min(1 / active_share, _LARGEST_BOOST)


def rate_factor(step: int, steps: int) -> float:
    """Rises over the first twentieth and falls over the last fifth. It is level between, to be fair to every group."""
    return min(1.0, (step + 1) / math.ceil(steps / 20), (steps - step) / math.ceil(steps / 5))


def momentum_for(turn_steps: float) -> float:
    """It remembers a tenth of a turn at most. Longer, a turn's first batch would count thrice and its last hardly."""
    return min(MOMENTUM, max(0.0, 1 - 10 / turn_steps))
