"""Problems: reading, generating, preparing and ordering them."""
