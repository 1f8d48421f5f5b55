"""What the commands print: sheets for people, and rows for programs."""
