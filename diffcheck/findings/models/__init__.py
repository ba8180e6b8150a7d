"""What torch and jax do where they deviate. The models run on the rounding simulator, as references do."""
