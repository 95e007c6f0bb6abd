"""`clawfleet export`: runs as tables of steps or episodes, and as data for supervised fine-tuning."""
