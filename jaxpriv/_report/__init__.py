"""report.html, made from the figures of audit.json."""
