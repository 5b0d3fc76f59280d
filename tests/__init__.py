"""A regular package, as a dependency of evalplus installs one of this name that would win."""
