"""The latent field: a Gaussian field seen through a monotone map."""
