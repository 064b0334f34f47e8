"""Converting and measuring other libraries' optimizers, and access to Keras' private API."""

# Importing Keras loads our optimizers, which must not find a module here half-initialised.
import keras  # noqa: F401
