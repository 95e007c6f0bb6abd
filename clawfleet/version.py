"""The package's version. It has a module of its own so that importing it does not import the public API."""

__version__ = "0.1.0"
