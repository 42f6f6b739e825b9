"""What users type and read: units, names and files."""
