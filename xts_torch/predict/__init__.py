"""All that touches a user's model. `Predictor` imports from `xts_torch`."""
