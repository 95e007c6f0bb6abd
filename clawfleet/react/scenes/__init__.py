"""Scene generation: objects, rooms, event families, simulation, ground truth and frames."""
