// Prints the addresses that the C library finds for a name.
#include <netdb.h>
#include <stdio.h>

int main(int argc, char **argv) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(argv[argc - 1], NULL, &wanted, &found);
    if (error) {
        puts(gai_strerror(error));
        return 1;
    }
    for (char text[64]; found; found = found->ai_next) {
        getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST);
        puts(text);
    }
    return 0;
}
