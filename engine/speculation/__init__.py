"""Guesses at the next tokens, which a step checks along with the one it must compute anyway."""
