"""Text summaries and plots of circuits."""
