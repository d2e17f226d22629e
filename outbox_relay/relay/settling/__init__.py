"""Step three: decide what each result means, and write that to Postgres."""
