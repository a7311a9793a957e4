"""Meters, records, collected outputs, and which value is best."""
