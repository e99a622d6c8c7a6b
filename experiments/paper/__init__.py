"""The tables and figures of the template-sharing paper, measured anew. See docs/paper.md."""
