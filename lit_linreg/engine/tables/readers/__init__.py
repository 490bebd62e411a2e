"""File formats. Each yields chunks of raw Arrow columns, and knows nothing of their meaning."""
