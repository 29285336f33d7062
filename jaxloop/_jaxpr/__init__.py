"""Reading and rewriting traced programs. All use of `jax.extend` is here."""
