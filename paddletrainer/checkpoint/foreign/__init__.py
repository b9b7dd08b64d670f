"""What saving and loading must know of the model classes of PaddleNLP and PaddleFormers. Neither is imported."""
