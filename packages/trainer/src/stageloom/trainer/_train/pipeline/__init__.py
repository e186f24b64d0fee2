"""From the config to a Pipeline, and the plan that it chose."""
