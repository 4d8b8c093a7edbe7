"""From pairs of text to token ids: templates, the prompt boundary, truncation and the caches."""
