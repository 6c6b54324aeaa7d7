//! The roles as processes of their own: their identities, and the calls between them.
