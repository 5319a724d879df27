"""Fields in text tables: their cells, what among those is data, and writing back."""
