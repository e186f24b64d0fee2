"""The latent T5 that a `hiddens` section trains. It comes in as any model, objective and kind of data would."""
