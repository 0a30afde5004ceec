"""LoRA adapters by name: which are served, to whom, and how an admin changes that."""
