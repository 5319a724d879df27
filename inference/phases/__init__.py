"""Finding the phases of a model, and weighing them by thermodynamic integration."""
