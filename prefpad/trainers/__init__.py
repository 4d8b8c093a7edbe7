"""Thin subclasses of TRL's trainers. This is the only part of prefpad that imports TRL."""
