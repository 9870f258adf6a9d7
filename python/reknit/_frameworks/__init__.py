"""What the plug-ins for Transformers and Lightning have in common. Importing any of its modules imports torch."""
