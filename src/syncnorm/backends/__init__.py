"""Local arithmetic. A backend does not communicate."""
