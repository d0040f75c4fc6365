"""The result files of load tools: a module for each."""
