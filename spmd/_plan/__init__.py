"""Plans: how they are made, priced, explained and stored."""
