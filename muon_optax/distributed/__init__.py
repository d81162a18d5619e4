"""All mesh logic: where leaves lie, and how their blocks are cut, grouped and shared out."""
