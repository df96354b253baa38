"""Penalised likelihood: the image that maximises `log-likelihood - prior`."""
