"""The one table of op cases, which every backend runs. A row with several outputs covers related forms at once."""

import op_cases_layers
import op_cases_movement
import op_cases_pointwise

CASES = op_cases_pointwise.CASES + op_cases_layers.CASES + op_cases_movement.CASES
