"""Starting the ranks, their roles, and what passes between them."""
