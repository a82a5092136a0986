"""The bodies of requests. Types are checked here, and ranges by `SamplingParams`. `null` means the default."""
