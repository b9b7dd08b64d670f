"""Where this process stands among the others, what it holds, and how it talks to them."""
