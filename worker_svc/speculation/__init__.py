"""Guesses at the next tokens, which one pass then checks together. A guess changes the speed, never the tokens."""
