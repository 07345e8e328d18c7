"""Speed and accuracy measurements on a real card. Run them from `ci/` as modules."""
