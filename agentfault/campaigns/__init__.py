"""Many runs: the plan, the store and the runners."""
