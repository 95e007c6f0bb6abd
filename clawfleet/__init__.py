"""An asynchronous batched inference engine for the HumanCLAW benchmark."""

__version__ = "0.1.0"
