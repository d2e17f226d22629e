"""Those who take part in the fault run. Each records what it really did, for the checker."""
