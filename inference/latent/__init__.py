"""The engines of the latent field."""
