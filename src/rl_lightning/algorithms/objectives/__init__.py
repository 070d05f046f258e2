"""Extra terms of an on-policy loss that own state."""
