"""What every kind of attention shares: the kernels' operators, tables, means, token orders and dense attention."""
