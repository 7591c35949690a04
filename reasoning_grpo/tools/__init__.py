"""Tools for submitters, reviewers and vendors. Neither the core nor the runtime imports them."""
