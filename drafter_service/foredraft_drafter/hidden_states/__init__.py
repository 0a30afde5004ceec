"""Drafters that read the target's hidden states: DFlash, DFlash2 and EAGLE-3."""
