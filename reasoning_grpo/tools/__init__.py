"""Tools for submitters, reviewers and vendors. Nothing that makes a run imports them."""
