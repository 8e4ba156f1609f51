"""What users declare: variables, parameters and their tuples."""
