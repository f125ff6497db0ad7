"""Documents and data as text: for the terminal, and as Markdown, JSON and CSV."""
