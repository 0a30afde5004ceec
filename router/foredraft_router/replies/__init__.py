"""What an answer may look like, and how its text is taken apart into reasoning, text and tool calls."""
